"""Every use of torch's private APIs, so that a new torch release has one folder to check."""
