"""What passes between our processes: frames, descriptors and the scoreboard."""
