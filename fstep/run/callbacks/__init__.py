"""What happens after each step."""
