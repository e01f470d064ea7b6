"""The pages for people. They are rendered here, and their scripts only call the public API."""
