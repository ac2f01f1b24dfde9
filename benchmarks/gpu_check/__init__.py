"""Everything that needs a card, in stages that fit a short loan of one."""
