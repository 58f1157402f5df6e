"""Rendering a summary as HTML, Markdown, JUnit, CSV tables and charts."""
