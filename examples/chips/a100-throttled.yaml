# The same A100, clocked as the real part is: beyond its limit, so that it throttles under load.
# The two energies are chosen to draw what the catalogue's A100 does. They include all that wakes with each part.
flopcast_chip: 1
base: a100.yaml
name: a100-throttled
power: 652.9 W # with every part busy at the full clock
power_w: 400 # the limit
core: {unit_power: 0.73 W}
hbm: {power: 179.8 W, energy_per_bit: 11 pJ}
