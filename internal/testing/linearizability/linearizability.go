// Package linearizability records what concurrent clients of etcd observe, and checks the history with porcupine.
package linearizability

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/anishathalye/porcupine"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	clientCount    = 3
	requestTimeout = time.Second
	checkTimeout   = time.Minute
)

// request is a read of the register, or a write of a value that no other request writes.
type request struct {
	isWrite bool
	value   string
}

var registerModel = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, output any) (bool, any) {
		if r := input.(request); r.isWrite {
			return true, r.value
		}
		return output == state, state
	},
}

// History holds the operations on one key. A write without a reply has the return time math.MaxInt64.
type History []porcupine.Operation

// Record starts clients that each alternately write and read one key at the given interval.
// The returned function stops them, and returns their history.
func Record(ctx context.Context, kv clientv3.KV, interval time.Duration) (stop func() History) {
	key, start := "/register/"+rand.Text(), time.Now()
	running, cancel := context.WithCancel(ctx)
	histories := make([]History, clientCount)
	var clients sync.WaitGroup
	for client := range clientCount {
		clients.Go(func() {
			for index := client; running.Err() == nil; index++ {
				r := request{isWrite: index%2 == 0, value: fmt.Sprint(client, "/", index)}
				operation := porcupine.Operation{ClientId: client, Input: r, Call: int64(time.Since(start)), Return: math.MaxInt64}
				value, err := send(ctx, kv, key, r)
				if err == nil {
					operation.Output, operation.Return = value, int64(time.Since(start))
				}
				if err == nil || r.isWrite {
					histories[client] = append(histories[client], operation)
				}
				time.Sleep(interval)
			}
		})
	}
	return sync.OnceValue(func() History {
		cancel()
		clients.Wait()
		return slices.Concat(histories...)
	})
}

func send(ctx context.Context, kv clientv3.KV, key string, r request) (value string, err error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	if r.isWrite {
		_, err = kv.Put(ctx, key, r.value)
		return "", err
	}
	response, err := kv.Get(ctx, key)
	if err != nil || len(response.Kvs) == 0 {
		return "", err
	}
	return string(response.Kvs[0].Value), nil
}

// Check returns an error unless the history is linearizable.
func (h History) Check() error {
	observed := map[any]bool{}
	for _, operation := range h {
		observed[operation.Output] = true
	}
	// A write without a reply whose value was never read can be ordered last. Omit it, as each doubles the search space.
	operations := slices.DeleteFunc(slices.Clone(h), func(operation porcupine.Operation) bool {
		return operation.Return == math.MaxInt64 && !observed[operation.Input.(request).value]
	})
	switch porcupine.CheckOperationsTimeout(registerModel, operations, checkTimeout) {
	case porcupine.Ok:
		return nil
	case porcupine.Illegal:
		return fmt.Errorf("the clients' history of %d operations is not linearizable", len(operations))
	default:
		return errors.New("the linearizability check timed out")
	}
}
