package kubeutil

import (
	"context"
	"errors"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
)

// Trigger is a watch whose matching events wake a waiting step.
type Trigger struct {
	Watch   func(context.Context, metav1.ListOptions) (watch.Interface, error)
	Options metav1.ListOptions
	// Predicate selects the events that fire the trigger. Nil selects all.
	Predicate func(watch.Event) bool
}

// NewNodeTrigger returns a trigger that fires on any change after node's resource version.
func NewNodeTrigger(client kubernetes.Interface, node *corev1.Node) Trigger {
	return Trigger{Watch: client.CoreV1().Nodes().Watch, Options: SelectByName(node.Name, node.ResourceVersion)}
}

// NewWakeFunc returns a function for upgrade.Decision.WakeOn that blocks until
// the first trigger fires or fails. triggers must not be empty.
func NewWakeFunc(triggers ...Trigger) func(context.Context) error {
	return func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		results := make(chan error, len(triggers))
		var group sync.WaitGroup
		for _, t := range triggers {
			group.Go(func() { results <- t.waitForEvent(ctx) })
		}
		first := <-results
		cancel()
		group.Wait()
		return first
	}
}

func (t Trigger) waitForEvent(ctx context.Context) error {
	watcher, err := t.Watch(ctx, t.Options)
	if err != nil {
		return err
	}
	defer watcher.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case event, ok := <-watcher.ResultChan():
			switch {
			case !ok:
				return errors.New("watch channel closed")
			case event.Type == watch.Error:
				return apierrors.FromObject(event.Object)
			case t.Predicate == nil || t.Predicate(event):
				return nil
			}
		}
	}
}
