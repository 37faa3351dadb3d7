"""JUnit, Markdown and HTML renderings of results."""
