"""Attention: the public function, its primitives, and their two back ends."""
