# 32 dies like the H100's on one wafer, each joined to four neighbours: flopcast chip examples/chips/wafer.yaml
# The budgets are those of one die. The wires have the figures of DeepFlow's on-package links (Ardalani et al. 2022).
flopcast_chip: 1
base: h100.yaml
name: wafer-die

scale_up:
  grid: [4, 8]
  chips: null
  link: die-to-die
  latency: 100 ns
  area: 2 mm2
  power: 34 W
  edge: 25%
  area_per_wire: 100 um2
  wires_per_mm: 400
  energy_per_bit: 1 pJ
  nominal_clock: 3 GHz
  nominal_voltage: 1 V
  threshold_voltage: 0.25 V
  min_voltage: 0.7 V
  max_voltage: 1.2 V
