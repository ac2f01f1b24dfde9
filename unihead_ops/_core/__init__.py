"""What an operator is, and what all operators share. Nothing here knows a device."""
