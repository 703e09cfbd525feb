// A scheduler that keeps a deep copy of every pod that it has ever seen. It opens no debug port.
package main

import (
	// Linking the profiler is what keeps Go's heap profile switched on.
	_ "net/http/pprof"
	"runtime"
	"time"
)

type Pod struct{ spec []byte }

//go:noinline
func (pod *Pod) DeepCopy() *Pod {
	return &Pod{append([]byte(nil), pod.spec...)}
}

var history, cache []*Pod

//go:noinline
func addPod() *Pod {
	cache = append(cache, &Pod{make([]byte, 4096)})
	return cache[len(cache)-1]
}

//go:noinline
func schedule(pod *Pod) {
	history = append(history, pod.DeepCopy(), pod.DeepCopy())
}

func main() {
	for len(cache) < 20000 {
		schedule(addPod())
	}
	runtime.GC()
	time.Sleep(time.Hour)
}
