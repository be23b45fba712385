# A base for a first chip: its budgets are shares, so every part follows die_area and power.
#   flopcast chip examples/chips/starter.yaml --set "die_area=600 mm2" --set "power=500 W"
# It has the technology of h100.yaml, and about its split. For another process, give that process's core.unit_area,
# core.unit_power and core.nominal_clock, and the area_per_bit and energy_per_bit of registers, l1 and l2.
flopcast_chip: 1
base: h100.yaml
name: starter
package_area: 5000 mm2 # roomy, so that the die limits the HBM stacks
price: null

core: {area: 39%, power: rest}
registers: {area: 2.3%, power: 8.6%}
l1: {area: 2.1%, power: 4.6%}
l2: {area: 10.4%, power: 4.3%}
hbm: {area: 3.2%, power: 15.4%}
scale_up: {area: 2.3%, power: 4.1%}
scale_out: {area: 0.3%, power: 0.8%}
other: {area: rest, power: 21.4%}
