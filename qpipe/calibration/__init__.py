"""Text -> tokens -> statistics."""
