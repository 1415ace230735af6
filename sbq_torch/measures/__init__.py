"""How Q-measure-learning stores its two measures, reads them, and maximises over continuous actions."""
