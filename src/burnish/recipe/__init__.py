"""Reading and checking a recipe, and assembling a run from it."""

from burnish.training.allocator import use_one_arena

use_one_arena()
