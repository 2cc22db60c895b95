"""The attention layers whose calls take `attention`'s options."""
