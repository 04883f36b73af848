package testdb

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
)

// Soaking reports whether this is one of the long runs of make soak.
func Soaking() bool { return os.Getenv("DBLEASE_SOAK") != "" }

// Seed returns the seed for a test's random choices: the one in DBLEASE_SEED, a fresh one in a long run, or else 1.
func Seed(t testing.TB) uint64 {
	seed := chooseSeed()
	t.Logf("to repeat this run, set DBLEASE_SEED=%d", seed)
	return seed
}

// SeedRapid does for the property tests of a package what Seed does for one test. Call it from TestMain.
func SeedRapid() {
	seed, checks := chooseSeed(), 100
	if Soaking() {
		checks = 1000
		fmt.Printf("to repeat the property tests, set DBLEASE_SEED=%d\n", seed)
	}
	if err := errors.Join(flag.Set("rapid.seed", fmt.Sprint(seed)), flag.Set("rapid.checks", fmt.Sprint(checks))); err != nil {
		panic(err)
	}
}

func chooseSeed() uint64 {
	if seed, err := strconv.ParseUint(os.Getenv("DBLEASE_SEED"), 10, 64); err == nil {
		return seed
	}
	if Soaking() {
		return rand.Uint64()>>1 + 1
	}
	return 1
}
