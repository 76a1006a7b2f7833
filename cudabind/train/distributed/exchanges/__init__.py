"""How ranks share what they have learned."""
