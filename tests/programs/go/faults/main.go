// Keeps more and more, 100 times a second.
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime/pprof"
	"strings"
	"time"
)

var replies []string

//go:noinline
func saveReply() { replies = append(replies, strings.Repeat("r", 100000)) }

func main() {
	// The linker keeps the profile only in a program that can read it.
	if len(os.Args) > 1 {
		pprof.WriteHeapProfile(os.Stdout)
	}
	fmt.Println("ready")
	bufio.NewReader(os.Stdin).ReadByte()
	for range time.Tick(10 * time.Millisecond) {
		saveReply()
	}
}
