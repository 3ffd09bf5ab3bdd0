/* All that cudaGL.h needs of OpenGL's header, so that the tasks need none installed. */
typedef unsigned int GLenum;
typedef unsigned int GLuint;
