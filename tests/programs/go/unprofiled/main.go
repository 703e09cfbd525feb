// Never reads its heap profile, so the linker turns profiling off.
package main

import "fmt"

func main() {
	fmt.Println("ready")
	fmt.Scanln()
}
