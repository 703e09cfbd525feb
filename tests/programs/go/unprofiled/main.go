// Never reads its heap profile, so the linker turns profiling off.
package main

import "fmt"

var kept [][]byte

func copyOf(original []byte) []byte { return append([]byte(nil), original...) }

//go:noinline
func fill() {
	for original := make([]byte, 1<<16); len(kept) < 512; {
		kept = append(kept, copyOf(original))
	}
}

func main() {
	fmt.Println("ready")
	fmt.Scanln()
	fill()
}
