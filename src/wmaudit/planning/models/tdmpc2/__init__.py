"""TD-MPC2 (Hansen, Su and Wang, 2024)."""
