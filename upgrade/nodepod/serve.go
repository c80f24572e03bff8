package nodepod

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// maxResultSize is the kubelet's limit for a termination message, in bytes.
const maxResultSize = 4096

// Serve is the main function of the pod's program. It calls recipe with the node's host, and reports the result to [Run].
// recipe must be idempotent, and must resume its own unfinished run: the pod can be restarted or created again.
//
// The program must exit with code 0 if Serve returns nil, which means that a success or a failure has been reported.
// An error means that recipe was interrupted or may be retried. The program must then exit with another code, so that
// the kubelet restarts it.
func Serve(ctx context.Context, recipe func(ctx context.Context, node host.Host) error) error {
	if recipe == nil {
		return upgrade.BadInput("Serve: recipe is required")
	}
	// The file is not created, because only the one that the kubelet mounts is read.
	file, err := os.OpenFile(corev1.TerminationMessagePathDefault, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return upgrade.BadInput("this process does not run in a pod: %w", err)
	}
	defer file.Close()
	node, err := NewHost()
	if err == nil {
		err = recipe(ctx, node)
	}
	_, writeErr := file.Write(encodeResult(err))
	if class := upgrade.ClassOf(err); err != nil && (ctx.Err() != nil || class == upgrade.Transient || class == upgrade.Blocked) {
		return errors.Join(err, writeErr)
	}
	return writeErr
}

// encodeResult returns the result for err, with its text shortened to fit into a termination message.
func encodeResult(err error) []byte {
	r := result{HasSucceeded: err == nil}
	if err != nil {
		r.Failure = new(upgrade.FindingOf(upgrade.Critical, err))
	}
	for limit := maxResultSize; ; limit = limit * 3 / 4 {
		if f := r.Failure; f != nil {
			for _, text := range []*string{&f.Subject, &f.Message, &f.Hint, (*string)(&f.Reason), (*string)(&f.Class)} {
				redacted := redact.String(*text)
				*text = strings.ToValidUTF8(redacted[:min(len(redacted), limit)], "")
			}
		}
		if data, _ := json.Marshal(r); len(data) <= maxResultSize { // Strings always encode.
			return data
		}
	}
}

// decodeResult returns the error that a terminated container has reported, or nil for a success.
// isReported is false if the container has not terminated, or has reported nothing.
func decodeResult(state corev1.ContainerState) (failure *upgrade.Error, isReported bool) {
	var r result
	if state.Terminated == nil || json.Unmarshal([]byte(state.Terminated.Message), &r) != nil {
		return nil, false
	}
	if f := r.Failure; f != nil {
		return &upgrade.Error{Class: f.Class, Reason: f.Reason, Subject: f.Subject, Message: f.Message, Hint: f.Hint}, true
	}
	return nil, r.HasSucceeded
}
