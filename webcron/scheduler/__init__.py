"""Between the ways in and the runner: is anything due, start a pass, and how do things stand."""
