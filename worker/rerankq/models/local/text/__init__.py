"""From templates and users' text to token ids."""
