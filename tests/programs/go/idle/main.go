// Holds a live heap, an idle one and many stacks. Asked again, it says how large each is.
package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

var kept, dropped [][]byte

func fill(count int) (blocks [][]byte) {
	for i := 0; i < count; i++ {
		block := make([]byte, 1000)
		block[0] = 1
		blocks = append(blocks, block)
	}
	return blocks
}

func main() {
	// With no goal for the heap, the runtime gives nothing back.
	debug.SetGCPercent(-1)
	for i := 0; i < 4000; i++ {
		go func() { select {} }()
	}
	kept, dropped = fill(60000), fill(30000)
	dropped = nil
	runtime.GC()
	fmt.Println("ready")
	fmt.Scanln()

	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	fmt.Println(stats.HeapAlloc, stats.StackInuse, stats.HeapIdle-stats.HeapReleased)
}
