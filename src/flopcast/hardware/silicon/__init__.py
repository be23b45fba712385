"""From process technology and budgets of area, power and die edge to a chip."""
