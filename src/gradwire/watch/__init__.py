"""Implements `gradwire watch`, which diagnoses the user's own job without changing it.

`injected/` is the recorder, which runs inside the job. The other modules run in `watch` itself.
"""
