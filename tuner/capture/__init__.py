"""`--capture`: takes the training command out of an unmodified shell or sbatch script."""
