# The same H100, clocked as the real part is: beyond its limit, so that it throttles under load.
# The two energies are chosen to draw what the catalogue's H100 does. They include all that wakes with each part.
flopcast_chip: 1
base: h100.yaml
name: h100-throttled
power: 1394.6 W # with every part busy at the full clock
power_w: 700 # the limit
core: {unit_power: 1.35 W}
hbm: {power: 375.6 W, energy_per_bit: 14 pJ}
