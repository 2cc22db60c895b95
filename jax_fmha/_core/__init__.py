"""What every operation shares: back ends, sharding and the custom call."""
