//go:build !cgo

package main

func leakInC() {}
