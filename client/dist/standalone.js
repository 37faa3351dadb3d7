document.body.append("todo")
