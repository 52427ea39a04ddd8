"""Turns results into terminal tables, HTML pages, Markdown and CSV."""
