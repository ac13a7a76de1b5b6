"""From a checkpoint file to a network and its spec. Each training framework is a module and a line in `loader`."""
