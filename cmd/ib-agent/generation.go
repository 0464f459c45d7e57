package main

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// generationVariable orders the agents of one run directory.
const generationVariable = "IB_CNI_GENERATION"

// generation defaults to when this program was installed. So the release that was
// put there last wins, be it an upgrade or a rollback.
func generation() (uint64, error) {
	text := os.Getenv(generationVariable)
	if text == "" {
		var program unix.Stat_t
		err := unix.Stat("/proc/self/exe", &program)
		return uint64(program.Ctim.Nano() / 1e6), err
	}
	number, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s=%q: write a whole number, higher for each rollout", generationVariable, text)
	}
	return number, nil
}
