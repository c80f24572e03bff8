package manifests

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade/host"
)

var (
	// fatalLinePattern matches the line with which a Go program, etcd or a Kubernetes component reports a fatal error.
	fatalLinePattern = regexp.MustCompile(`^(panic:|fatal error:|Error:|flag provided but|flag needs|bad flag syntax|` +
		`invalid (boolean )?value|F\d{4} |\{"level":"(fatal|panic)")|` +
		`"command failed"|failed to verify flags|"failed to start"|\t(fatal|panic)\t`)
	// quotedFilePattern matches the Kubernetes decoding errors that quote the whole file, which can contain encryption keys.
	quotedFilePattern = regexp.MustCompile(`(?s)(Object '(?:Kind|apiVersion)' is missing) in '.*`)
	// klogFailurePattern is the text form of the line with which a Kubernetes component exits.
	klogFailurePattern = regexp.MustCompile(`"command failed" err=(".*")$`)
)

// LogTail returns the last lineCount lines of c's log, with credentials redacted. If c has exited and a usage text or a
// stack trace follows the fatal error, the line with that error is prepended.
func LogTail(ctx context.Context, node Node, c Container, lineCount int) (string, error) {
	const maxLineLength = 400
	log, err := readLog(ctx, node.withDefaults().Host, c)
	from := len(log) - min(len(log), max(lineCount, 0))
	earlier, log := log[:from], log[from:]
	for _, line := range slices.Backward(earlier) {
		if c.Exited && fatalLinePattern.MatchString(line) {
			log = slices.Concat([]string{line, "…"}, log)
			break
		}
	}
	for i, line := range log {
		log[i] = sanitizeLine(line, maxLineLength)
	}
	return strings.Join(log, "\n"), err
}

func sanitizeLine(line string, maxLength int) string {
	if line = redact.String(line); len(line) > maxLength {
		return strings.ToValidUTF8(line[:maxLength], "") + "…"
	}
	return line
}

// findExitCause returns the error with which a process exited, or else the last line of its log.
func findExitCause(log []string) string {
	const maxCauseLength = 1000
	if len(log) == 0 {
		return ""
	}
	cause := log[len(log)-1]
	for index, line := range slices.Backward(log) {
		if !fatalLinePattern.MatchString(line) {
			continue
		}
		var structured struct{ Msg, Err, Error string }
		if _, first, multiline := strings.Cut(line, `"command failed" err=<`); multiline {
			cause = strings.TrimSuffix(first+strings.Join(log[index+1:], " "), ">")
		} else if match := klogFailurePattern.FindStringSubmatch(line); match != nil {
			cause = strings.ReplaceAll(match[1][1:len(match[1])-1], `\"`, `"`)
		} else if json.Unmarshal([]byte(line), &structured) == nil && structured.Err+structured.Error != "" {
			cause = structured.Err + structured.Error
		} else {
			cause = line
		}
		break
	}
	return sanitizeLine(strings.Join(strings.Fields(cause), " "), maxCauseLength)
}

// readLog returns the non-empty lines at the end of c's log, without the CRI prefixes. It truncates the log where an
// error begins to quote a configuration file.
func readLog(ctx context.Context, h host.Host, c Container) ([]string, error) {
	const maxBytes = 256 << 10
	out, err := h.Run(ctx, host.Command{Path: "tail", Args: []string{"-c", strconv.Itoa(maxBytes), "--", c.LogPath}})
	var lines []string
	for line := range strings.Lines(string(out)) {
		// The CRI log format is: timestamp, stream, partial flag, text.
		fields := strings.SplitN(strings.TrimSpace(line), " ", 4)
		if len(fields) < 4 {
			continue
		}
		if c.Exited && quotedFilePattern.MatchString(fields[3]) {
			return append(lines, quotedFilePattern.ReplaceAllString(fields[3], "$1")), err
		}
		lines = append(lines, fields[3])
	}
	return lines, err
}
