"""PPO in Gymnasium environments."""
