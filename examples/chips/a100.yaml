# An A100 of 80 GB, everything derived: flopcast chip examples/chips/a100.yaml
# The technology figures are not published ones. They are plausible values, chosen so that the budgets give the
# datasheet's rates and sizes. The prices are invented.
flopcast_chip: 1
name: a100-derived
architecture: ampere
die_area: 826 mm2
package_area: 1330 mm2
power: 400 W

core:
  area: 324.5 mm2
  power: rest
  unit_area: 0.75 mm2
  unit_power: 0.39 W
  flops_per_cycle: 512
  units_per_sm: 4
  array: [16, 16]
  formats: {bf16: 1, fp16: 1, int8: 2}
  nominal_clock: 1.41 GHz
  nominal_voltage: 0.8 V
  threshold_voltage: 0.2 V
  min_voltage: 0.55 V
  max_voltage: 1.1 V

registers:
  area: 18.12 mm2
  power: 35 W
  energy_per_bit: 55 fJ
  leakage_per_bit: 9 pW
  area_per_bit: 0.06 um2
  bank_size: 16 KB
  overhead: 25%

l1:
  area: 12.75 mm2
  power: 20.3 W
  energy_per_bit: 130 fJ
  leakage_per_bit: 9 pW
  area_per_bit: 0.06 um2
  bank_size: 32 KB
  overhead: 20%

l2:
  area: 90.2 mm2
  power: 9.7 W
  energy_per_bit: 260 fJ
  leakage_per_bit: 8.4 pW
  area_per_bit: 0.05 um2
  bank_size: 32 KB
  overhead: 20%
  controller_area: 0.0005 mm2

hbm:
  area: 25 mm2
  power: 73.8 W
  edge: 50%
  stack_size: 16 GB
  stack_area: 100 mm2
  controller_area: 5 mm2
  wires_per_stack: 1024
  wires_per_mm: 100
  energy_per_bit: 4.5 pJ
  leakage_per_bit: 0.6 pW
  nominal_clock: 3.186 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.4 V
  min_voltage: 1 V
  max_voltage: 1.35 V

scale_up:
  area: 25 mm2
  power: 19.2 W
  edge: 25%
  chips: 8
  link: nvlink-3
  area_per_wire: 0.5 mm2
  wires_per_mm: 1.7
  energy_per_bit: 8 pJ
  nominal_clock: 50 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.35 V
  min_voltage: 0.85 V
  max_voltage: 1.3 V

scale_out:
  area: 2 mm2
  power: 2.6 W
  edge: 5%
  area_per_wire: 0.5 mm2
  wires_per_mm: 1.7
  energy_per_bit: 13 pJ
  nominal_clock: 50 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.35 V
  min_voltage: 0.85 V
  max_voltage: 1.3 V

other: {area: rest, power: 71 W} # vector units, control, the host link, and what an idle GPU draws

price: {silicon: 6 USD/mm2, hbm: 25 USD/GB, other: 4000 USD, lifetime: 4 years, electricity: 0.1 USD/kWh}
