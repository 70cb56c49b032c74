"""Talking with a model: conversations in its template, and its tokens read as answers and tool calls."""
