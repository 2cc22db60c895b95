"""The weight formats, and conversion to and from them."""
