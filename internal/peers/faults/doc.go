// Package faults tests dblease against real failures of real servers on loopback. With DBLEASE_SOAK set, as make soak
// does, the long tests run at full length.
package faults
