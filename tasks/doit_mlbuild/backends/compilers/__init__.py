"""Route compiler commands through the job scheduler and ccache."""
