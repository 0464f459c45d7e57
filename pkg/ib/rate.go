package ib

// Rate10Gbps is what OpenSM gives a broadcast group by default.
const Rate10Gbps Rate = 3

// The speeds that the codes are named after.
var rateMbps = map[Rate]int{
	2: 2_500, 3: 10_000, 4: 30_000, 5: 5_000, 6: 20_000, 7: 40_000, 8: 60_000, 9: 80_000, 10: 120_000,
	11: 14_000, 12: 56_000, 13: 112_000, 14: 168_000, 15: 25_000, 16: 100_000, 17: 200_000, 18: 300_000,
	19: 28_000, 20: 50_000, 21: 400_000, 22: 600_000, 23: 800_000, 24: 1_200_000,
}

// Mbps returns the nominal speed that r stands for, or zero for an unknown code.
func (r Rate) Mbps() int { return rateMbps[r] }
