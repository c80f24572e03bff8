package upgrade

import (
	"runtime"
	"runtime/debug"
	"sync"
)

// runConcurrently calls fn for each index in [0, count), and waits for all calls. It repeats the first panic or
// [runtime.Goexit] in the caller's goroutine, where the caller can recover and Run can release its locks.
func runConcurrently(count int, fn func(index int)) {
	var (
		group     sync.WaitGroup
		once      sync.Once
		propagate func()
	)
	for index := range count {
		group.Go(func() {
			hasReturned := false
			defer func() {
				switch value := recover(); {
				case value != nil:
					if err, ok := value.(runtime.Error); ok {
						value = runtimePanic{err, debug.Stack()}
					}
					once.Do(func() { propagate = func() { panic(value) } })
				case !hasReturned:
					once.Do(func() { propagate = runtime.Goexit })
				}
			}()
			fn(index)
			hasReturned = true
		})
	}
	group.Wait()
	if propagate != nil {
		propagate()
	}
}

// runtimePanic is a [runtime.Error] with the stack of the goroutine in which it occurred.
type runtimePanic struct {
	cause runtime.Error
	stack []byte
}

func (p runtimePanic) Error() string { return p.cause.Error() + "\n" + string(p.stack) }
func (p runtimePanic) Unwrap() error { return p.cause }
func (runtimePanic) RuntimeError()   {}
