# The same as the default, which splits long sequences over GPUs where that helps.
extends: default
