"""Results as one file to keep or send: a page, Markdown or CSV."""
