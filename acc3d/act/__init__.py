"""ACT and ACT-Aug on single images: one-step generators that need no teacher."""
