package link

import (
	"context"
	"encoding/json"
	"fmt"

	"netagent/internal/panics"
)

// Call is the name of a call, with the types of its question and its answer.
type Call[Question, Answer any] string

// None is a question or an answer that says nothing.
type None struct{}

// Files lets a question or an answer that embeds it carry descriptors, which are then the receiver's to close. Those of
// a question stay the caller's too. Those of an answer are closed once they are sent.
type Files struct {
	FDs []int `json:"-"`
}

func (f *Files) files() *Files { return f }

type carrier interface{ files() *Files }

func encode[Body any](body Body) (f frame, err error) {
	if carries, ok := any(&body).(carrier); ok {
		f.fds = carries.files().FDs
	}
	f.body, err = json.Marshal(body)
	return f, err
}

// decode closes the descriptors that it does not pass on.
func decode[Body any](f frame) (body Body, err error) {
	if f.kind == errorFrame {
		err = fmt.Errorf("%.1000q", f.body)
	} else {
		err = json.Unmarshal(f.body, &body)
	}
	if carries, ok := any(&body).(carrier); ok && err == nil {
		carries.files().FDs = f.fds
	} else {
		CloseFDs(f.fds...)
	}
	return body, err
}

// Do makes the call, and waits for its answer.
func (c Call[Question, Answer]) Do(ctx context.Context, conn *Conn, question Question) (none Answer, _ error) {
	call, err := encode(question)
	if err != nil {
		return none, err
	}
	call.name = string(c)
	answer, err := conn.exchange(ctx, call)
	if err != nil {
		return none, err
	}
	return decode[Answer](answer)
}

// Handlers are the calls that one side answers.
type Handlers map[string]func(context.Context, frame) (frame, error)

// Handle adds the call to handlers. The context of answer ends when it returns, or when the caller no longer waits.
func (c Call[Question, Answer]) Handle(handlers Handlers, answer func(context.Context, Question) (Answer, error)) {
	handlers[string(c)] = func(ctx context.Context, call frame) (frame, error) {
		question, err := decode[Question](call)
		if err != nil {
			return frame{}, err
		}
		body, err := answer(ctx, question)
		if err != nil {
			return frame{}, err
		}
		return encode(body)
	}
}

func (h Handlers) answer(ctx context.Context, call frame) (answer frame) {
	handle := h[call.name]
	if handle == nil {
		CloseFDs(call.fds...)
		return failure(call, fmt.Errorf("there is no call %q", call.name))
	}
	err := panics.Catch(func() (err error) {
		answer, err = handle(ctx, call)
		return err
	})
	if err != nil {
		return failure(call, err)
	}
	answer.id, answer.kind = call.id, answerFrame
	return answer
}

func failure(call frame, err error) frame {
	return frame{id: call.id, kind: errorFrame, body: []byte(err.Error())}
}
