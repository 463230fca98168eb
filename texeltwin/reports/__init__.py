"""What the commands print and write: text, JSON, JUnit, Markdown and HTML."""
