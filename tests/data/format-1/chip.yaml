format_version: 1
flopcast_chip: 1
name: v100-derived
architecture: volta
die_area: 815 mm2
package_area: 1230 mm2
power: 300 W

core:
  area: 244.5 mm2
  power: rest
  unit_area: 0.38 mm2
  unit_power: 0.13 W
  flops_per_cycle: 128
  units_per_sm: 8
  array: [4, 4]
  formats: {fp16: 1}
  nominal_clock: 1.33 GHz
  nominal_voltage: 0.8 V
  threshold_voltage: 0.2 V
  min_voltage: 0.55 V
  max_voltage: 1.1 V

registers:
  area: 17.93 mm2
  power: 90.66 W
  energy_per_bit: 110 fJ
  leakage_per_bit: 9 pW
  area_per_bit: 0.08 um2
  bank_size: 16 KB
  overhead: 25%

l1:
  area: 8.3945 mm2
  power: 31.23 W
  energy_per_bit: 130 fJ
  leakage_per_bit: 9 pW
  area_per_bit: 0.08 um2
  bank_size: 32 KB
  overhead: 20%

l2:
  area: 65.7053 mm2
  power: 2.4 W
  energy_per_bit: 130 fJ
  leakage_per_bit: 8.4 pW
  area_per_bit: 0.064 um2
  bank_size: 32 KB
  overhead: 20%
  controller_area: 0.004 mm2

hbm:
  area: 20.212 mm2
  power: 48 W
  edge: 50%
  stack_size: 4 GB
  stack_area: 100 mm2
  controller_area: 5 mm2
  wires_per_stack: 1024
  wires_per_mm: 400
  energy_per_bit: 4.2 pJ
  leakage_per_bit: 0.6 pW
  nominal_clock: 1.38 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.4 V
  min_voltage: 1 V
  max_voltage: 1.8 V

scale_up:
  area: 25 mm2
  power: 9.6 W
  edge: 25%
  chips: 8
  link: nvlink-3
  area_per_wire: 0.5 mm2
  wires_per_mm: 1.7
  energy_per_bit: 8 pJ
  nominal_clock: 25 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.35 V
  min_voltage: 0.85 V
  max_voltage: 1.3 V

scale_out:
  area: 2 mm2
  power: 1.3 W
  edge: 5%
  area_per_wire: 0.5 mm2
  wires_per_mm: 1.7
  energy_per_bit: 13 pJ
  nominal_clock: 25 GHz
  nominal_voltage: 1.2 V
  threshold_voltage: 0.35 V
  min_voltage: 0.85 V
  max_voltage: 1.3 V

other: {area: rest, power: 4.46 W} # vector units, control and the host link
