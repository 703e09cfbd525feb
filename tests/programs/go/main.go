// Holds memory in several ways, and writes its own profile: main FOLDER [STACKS].
package main

import (
	"bufio"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"strconv"
)

type Task struct{ labels [40]string }

var kept []interface{}

//go:noinline
func (task *Task) DeepCopy() *Task {
	copied := *task
	return &copied
}

func inlinedBuffer(size int) []byte { return make([]byte, size) }

//go:noinline
func fillCache() {
	for i := 0; i < 20000; i++ {
		kept = append(kept, inlinedBuffer(1000+i%3000))
	}
}

//go:noinline
func garbage() {
	for i := 0; i < 20000; i++ {
		kept[0] = make([]byte, 4096)
	}
}

// branch gives each path a stack of its own.
//
//go:noinline
func branch(path, level int) {
	if level == 15 {
		kept = append(kept, make([]byte, 64))
	} else if path>>level&1 == 0 {
		branch(path, level+1)
	} else {
		branch(path, 1+level)
		runtime.KeepAlive(path)
	}
}

func copyTasks(count int) {
	for i := 0; i < count; i++ {
		kept = append(kept, new(Task).DeepCopy())
	}
}

func saveProfile(name string, debug int) {
	file, _ := os.Create(os.Args[1] + "/" + name)
	pprof.Lookup("heap").WriteTo(file, debug)
	file.Close()
}

func main() {
	input := bufio.NewReader(os.Stdin)
	if len(os.Args) > 2 {
		runtime.MemProfileRate = 1
		stacks, _ := strconv.Atoi(os.Args[2])
		for path := 0; path < stacks; path++ {
			branch(path, 0)
		}
		runtime.GC()
		fmt.Println("ready")
		input.ReadByte()
		return
	}
	copyTasks(100000)
	fillCache()
	garbage()
	runtime.GC()
	fmt.Println("ready")
	input.ReadByte()

	copyTasks(50000)
	leakInC()
	runtime.GC()
	saveProfile("heap.pb.gz", 0)
	saveProfile("heap.txt", 1)
	fmt.Println("done")
	input.ReadByte()
}
