"""How each kind of agent learns a whole log. Each fills the agent, and returns the `Caution` for it to keep."""
