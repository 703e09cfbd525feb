//go:build cgo

package main

// #include <stdlib.h>
// __attribute__((noipa)) void leak_in_c(void) { void *volatile block = malloc(1000); }
import "C"

func leakInC() {
	for i := 0; i < 101; i++ {
		C.leak_in_c()
	}
}
